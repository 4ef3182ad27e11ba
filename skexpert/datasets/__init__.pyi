from ._nuclei import make_nuclei as make_nuclei
from ._objects import make_objects as make_objects
from ._organs import make_organs as make_organs
from ._plaques import make_plaques as make_plaques
from ._sections import make_sections as make_sections
from ._tumors import make_tumours as make_tumours
