from minidnn.cli.options import ConfigOrModel, Overrides, config_and_model
from minidnn.cli.output import say, say_table


def command(source: ConfigOrModel, overrides: Overrides = None) -> None:
    """Show a network's shapes, parameters, FLOPs and memory."""
    config, net = config_and_model(source, overrides or [], device="cpu")
    summary = net.summary(config.settings().batch_size) if net else config.summary(config.count_classes())
    header, *rows = summary.table()
    say_table(header, rows, left=2)
    say(summary.memory)
