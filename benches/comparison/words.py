"""How brokers and figures are written for people."""

TITLES = {
    "nats": "NATS",
    "rabbitmq": "RabbitMQ",
    "rocketmq": "RocketMQ",
    "rocketmq-grpc": "RocketMQ",
    "apogee-remoting": "Apogee",
    "apogee-grpc": "Apogee",
}
# By the end of a figure's name: its units, each a thousand of the one before.
UNITS = {
    "rate": ("/s", " k/s", " M/s"),
    "us": (" µs", " ms", " s"),
    "ms": (" ms", " s"),
    "mib": (" MiB",),
    "percent": ("%",),
    "ratio": ("",),
}


def title(broker: str) -> str:
    return TITLES.get(broker, broker.capitalize())


def number(value: float) -> str:
    """To three digits, or to a hundredth."""
    decimals = sum(abs(value) < limit for limit in (9.995, 99.95))
    return f"{value:,.{decimals}f}"


def quantity(figure: str, value: float) -> str:
    """`figure` names a field of `Row`."""
    unit, *larger = UNITS[figure.rpartition("_")[2]]
    while larger and value >= 999.5:
        value, unit = value / 1000, larger.pop(0)
    return number(value) + unit
