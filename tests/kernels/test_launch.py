"""What `launch` hands to Triton's launcher, with a stand-in for the driver. This needs no GPU."""

import contextlib
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")
launching = pytest.importorskip("keenvl.kernels.fused.launch")
STREAM = 7


class OnGpu(torch.Tensor):
    def get_device(self):
        return 0


def fill(out, value, SIZE: triton.language.constexpr):
    pass


@pytest.fixture
def launcher(monkeypatch):
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", 86, 32)
    driver.get_current_device.return_value, driver.get_current_stream.return_value = 0, STREAM
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**16}
    driver.utils.load_binary.return_value = None, "function", 0, 0, 1024
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(launching, "_compiled", {})
    return driver.launcher_cls.return_value


@pytest.mark.parametrize("is_checked", [True, False])
def test_a_launch_is_tritons_own_less_its_hooks(launcher, monkeypatch, is_checked):
    if is_checked and not launching._uses_internals:
        pytest.skip(f"the internals of Triton {triton.__version__} are not used")
    monkeypatch.setattr(launching, "_uses_internals", is_checked)
    kernel, out = triton.JITFunction(fill), torch.zeros(4).as_subclass(OnGpu)
    with launching.warm_up(out.device):
        launching.launch(kernel, (3, 2), out, 5, SIZE=4)
    launcher.assert_not_called()

    kernel[3, 2](out, 5, SIZE=4)
    with mock.patch.object(kernel, "run", wraps=kernel.run) as public_launch:
        for _ in range(2):
            launching.launch(kernel, (3, 2), out, 5, SIZE=4)
    assert public_launch.call_count == (1 if is_checked else 2)
    tritons, *ours = ((*call.args[:6], id(call.args[9]), *call.args[10:]) for call in launcher.call_args_list)
    assert ours == [tritons] * 2
    assert (tritons[:5], tritons[6:]) == ((3, 2, 1, STREAM, "function"), (id(out), 5, 4))
