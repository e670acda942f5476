"""Installs the simulated device in each Python process that has this folder on its path, when it imports torch."""

import importlib.util
import os
import sys


class AfterTorch:
    """A finder that leaves the import to the usual ones, and only adds to its end."""

    _is_searching = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests.simulated_device.installation import install

            install(int(os.environ["SIMULATED_DEVICES"]))

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
