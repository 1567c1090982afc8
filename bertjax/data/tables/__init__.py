"""From a table in any format to records, and the columns that a task needs."""
