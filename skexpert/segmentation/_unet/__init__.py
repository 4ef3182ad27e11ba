"""A small 2-D U-Net, equivariant to reflections and 90-degree rotations, compiled for CPUs."""
