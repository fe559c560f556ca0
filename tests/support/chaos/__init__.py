"""Sends seeded requests through the harness while its services fail, and judges every answer.

`requests.py` makes the requests and knows their answers, `clients.py` sends them, `faults.py` has
what can happen to a service, and `run.py` puts these together in rounds.
"""
