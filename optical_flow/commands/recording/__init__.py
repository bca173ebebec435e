"""`optical-flow run`: its folder of results, and how a run is continued."""
