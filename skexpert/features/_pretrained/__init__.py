"""Features of pretrained timm backbones. torch and timm are imported on use."""
