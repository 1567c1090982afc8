"""The jobs that the command line and `import bertjax` both offer."""
