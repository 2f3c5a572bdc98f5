"""hls4ml's configurations, read without hls4ml."""

from forerun.workloads.frontends.hls4ml.source import Hls4mlSource

__all__ = ["Hls4mlSource"]
