"""What `explain` and `profile` tell, from a traced program and from a compiled one."""
