"""Where the user's module belongs in a task folder. The orchestrator imports this too."""


def place_in_project(module: str) -> str:
    return f"project/{module.replace('.', '/')}.py"
