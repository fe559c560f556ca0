"""The prefill service, which computes prompts and lends their blocks."""
