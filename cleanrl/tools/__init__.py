"""The `cleanrl` command, one module for each job. Tools load scripts; scripts never import tools."""
