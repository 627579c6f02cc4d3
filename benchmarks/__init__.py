"""pt2kit beside its peers. Each module's `table()` measures, and gives Markdown."""
