"""The subcommands of `optical-flow`. torch is imported only once one runs."""
