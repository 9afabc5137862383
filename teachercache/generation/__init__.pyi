from .answering import generate as generate
from .generate_options import GenerateConfig as GenerateConfig
