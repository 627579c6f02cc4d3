"""Any batch size on a program whose own is fixed."""
