"""Settings, logging, the cache, file output, devices and distributed training: what the other packages build on."""
