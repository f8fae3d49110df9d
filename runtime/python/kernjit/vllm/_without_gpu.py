"""vLLM's configs and models as they are on Hopper, on a host with no GPU. Import it before the rest of vLLM."""

from typing import Any

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from . import BACKEND


class HopperStandIn(CpuPlatform):
    _enum = PlatformEnum.OOT  # A CPU's models would have other routers, and trace into their experts.
    device_name = "cuda"
    update_block_size_for_backend = vars(Platform)["update_block_size_for_backend"]

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(9, 0)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """A CPU's would change how the model is compiled. These passes are for vLLM's own kernels."""
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, **keywords: Any) -> Any:
        """A CPU's backends stand for all but kernjit's."""
        if selected_backend is not None and selected_backend.name == BACKEND:
            return selected_backend.get_path()
        return super().get_attn_backend_cls(selected_backend, **keywords)

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's own will run."""


vllm.platforms.current_platform = HopperStandIn()

# These modules keep the platform that they find.
from vllm.model_executor.layers.fused_moe import config as _experts
from vllm.model_executor.models import registry

_experts.current_platform = CpuPlatform()  # It allows experts with no gate only on platforms that it knows.
registry._run_in_subprocess = lambda inspect: inspect()  # Another process would have no platform.
