"""A torch module as plain data: the list of torch functions that it calls, which runs without the module's class."""
