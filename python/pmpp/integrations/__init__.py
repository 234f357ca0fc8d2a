"""What pmpp knows about other libraries. None of them is required, or imported before its use."""
