from ._classifier import TIPoolingNet as TIPoolingNet
from ._pixelwise import PixelwiseNetwork as PixelwiseNetwork
from ._pixelwise import configure_pixelwise_network as configure_pixelwise_network
from ._pooling import TIPooling as TIPooling
