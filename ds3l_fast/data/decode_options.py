"""Converts a run's settings to the decoder's options."""

from ds3l_fast.core.settings import Settings, parse_channels
from ds3l_fast.standalone.decode import DecodeOptions


def get_decode_options(settings: Settings) -> DecodeOptions:
    """Return the options with which a run with `settings` decodes every image, in training and afterwards."""
    return DecodeOptions(parse_channels(settings.channels), settings.color_correction)
