"""Many batches to a store, on one machine or many."""
