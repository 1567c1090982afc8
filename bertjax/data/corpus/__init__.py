"""Building a corpus on all cores, and opening one."""
