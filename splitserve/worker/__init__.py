"""A worker process of either role: start-up, reports to routers, and draining. See `run`."""
