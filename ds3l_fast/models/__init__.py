"""Network architectures, timm backbones, the feature extractor, and the open-set classifier that a run saves."""
