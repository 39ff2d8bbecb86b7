"""A worker's command: checks its Python and its folder, and only then loads the kit from there.

Any Python must be able to read this. The kit is the compiled modules of this package and of
cloudpickle, with the worker's orders.
"""

import marshal
import os
import sys
import time

tag, way, slot, patience, path = sys.argv[1:]
own_tag = getattr(getattr(sys, "implementation", None), "cache_tag", None)
if own_tag != tag:
    sys.stderr.write("gpulane: this is Python " + sys.version.split()[0] + " at " + sys.executable)
    sys.stderr.write("\n")
    sys.exit(86)
sys.path[:] = filter(None, sys.path)  # the working folder may be shared with others
if way == "own":
    os.makedirs(path, 0o700, exist_ok=True)
try:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(folder).st_uid != os.geteuid() or os.fstat(folder).st_mode & 0o077:
        sys.exit("gpulane: " + path + " is not a private folder of this user")
    deadline = time.monotonic() + float(patience)
    while way == "own" and "kit" not in os.listdir(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    with open(os.open("kit", os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as kit:
        if os.fstat(kit.fileno()).st_uid != os.geteuid():
            sys.exit("gpulane: " + path + " holds another user's file")
        modules, orders = marshal.loads(kit.read())
except FileNotFoundError:
    sys.stderr.write("gpulane: this worker's Executor has gone\n")
    sys.exit(0)
for name, _, is_package in modules:
    module = sys.modules[name] = type(sys)(name)
    module.__spec__ = type(sys.__spec__)(name, None, is_package=is_package)
    module.__package__ = module.__spec__.parent
    if is_package:
        module.__path__ = []
for name, code, is_package in modules:
    if not is_package:
        setattr(sys.modules[name.partition(".")[0]], name.partition(".")[2], sys.modules[name])
    sys.modules[name].__file__ = code.co_filename
    exec(code, vars(sys.modules[name]))
sys.exit(sys.modules["_gpulane.worker"].main(folder, path, way, int(slot), orders))
