"""Whether two versions of a model agree, and if not, where they part. Every verb asks here."""
