"""Devices: facts from data sheets, found by name or read from a user's TOML file."""

from forerun.devices.device import ARCHITECTURES, PRECISIONS, Device
from forerun.devices.lookup import UnknownDeviceError, catalogue, find_device, fpga_of

__all__ = ["ARCHITECTURES", "PRECISIONS", "Device", "UnknownDeviceError", "catalogue", "find_device", "fpga_of"]
