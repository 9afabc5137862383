from .attribute_options import AttributeConfig as AttributeConfig
from .attribute_options import StudyConfig as StudyConfig
from .reexports import GenerateConfig as GenerateConfig
from .reexports import generate as generate
from .studies import study as study
from .tracing import attribute as attribute
