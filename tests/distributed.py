from contextlib import contextmanager

from torch import distributed


@contextmanager
def fake_mesh(device="cpu"):
    """This process as the first of two ranks. Collectives do nothing, and no socket is opened."""
    from torch.distributed.tensor import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        yield init_device_mesh(device, (2,))
    finally:
        distributed.destroy_process_group()
