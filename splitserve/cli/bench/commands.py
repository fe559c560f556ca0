"""The table of `splitserve bench` commands."""

import typer

from splitserve.cli.bench import kernels, serve, services, step, text

app = typer.Typer(help="Measure speed.")
for function in (
    serve.serve,
    serve.plot,
    text.perplexity,
    text.experts,
    kernels.kernels,
    step.step,
    services.transfer,
    services.overhead,
    services.routing,
    services.queueing,
):
    app.command()(function)
