import importlib.util
import os

os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_ignore_collect(collection_path, config):
    """The libraries are in an environment of their own. Asked for by name, these tests fail without them."""
    is_named = any("models" in argument for argument in config.invocation_params.args)
    return True if not is_named and importlib.util.find_spec("timm") is None else None
