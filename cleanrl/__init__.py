"""OneFile RL: each module here is a script that stands alone; `cleanrl.tools` is the `cleanrl` command."""
