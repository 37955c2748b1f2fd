"""Running shards on an Android phone, over adb."""

from android_push.backend import open_adb_backend
from android_push.check import check_device
from android_push.device import list_devices
from android_push.phone import Phone

__all__ = ["Phone", "check_device", "list_devices", "open_adb_backend"]
