"""What the ranks of an MPI job must agree on before they train together."""

from collections.abc import Sequence
from typing import Any

from minidnn.engine.model import Model
from minidnn.errors import InputError
from minidnn.parallel import World


def join(world: World, model: Model, identity: dict[str, Any], spaces: Sequence[str]) -> None:
    mine = {**identity, "network": model.blueprint.to_fields(), "step": model.step}
    others = world.gather(mine)
    if different := [key for key in mine if any(other[key] != mine[key] for other in others)]:
        raise InputError(f"the ranks differ in their {different[0]}; give all the same data, settings and seed")
    # Gradients are summed as they lie, padding and all.
    device = model.device
    kinds = world.gather((device.channel_multiple, device.input_channel_multiple, device.description))
    if odd := [kind for kind in kinds if kind[:2] != kinds[0][:2]]:
        raise InputError(
            f"ranks on {kinds[0][2]} and on {odd[0][2]} cannot train together; "
            "give all the same device and, on CPUs, the same MINIDNN_ISA"
        )
    copy_root_weights(world, model, spaces)


def copy_root_weights(world: World, model: Model, spaces: Sequence[str]) -> None:
    """Ranks agree on everything but the running statistics, which each takes from its own share."""
    for space in ("parameters", *(space for space in spaces if space == "average")):
        model.store.write_flat(space, world.from_root(model.store.flat(space).read()))
