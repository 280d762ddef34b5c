"""Reading a store. Nothing here changes one."""
