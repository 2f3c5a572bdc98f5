"""Synthesis as a measurement: generated hardware through open tools, or an hls4ml project through a vendor's."""
