"""Every default, as pure functions of the spec, the data's facts and the hardware. None needs torch."""
