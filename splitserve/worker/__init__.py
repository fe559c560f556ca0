"""What prefill and decode workers share: settings, start-up, ranks and reporting to routers."""
