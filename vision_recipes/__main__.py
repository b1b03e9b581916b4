import difflib
import importlib
import sys
from typing import NoReturn

import vision_recipes

COMMANDS = {name: f"main_{name}" for name in vision_recipes.RECIPES}
COMMANDS |= {name.replace("_", "-"): f"tools.{name}" for name in vision_recipes.TOOLS}
USAGE = f"usage: vision-recipes COMMAND [options]\ncommands: {', '.join(COMMANDS)}\nEach explains itself with --help."


def main() -> NoReturn:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"  # the command reads the rest
    if name in ("-h", "--help"):
        print(USAGE)
        sys.exit(0)
    if name.replace("_", "-") not in COMMANDS:
        hint = "".join(f' Did you mean "{close}"?' for close in difflib.get_close_matches(name, COMMANDS, n=1))
        print(f'error: there is no command "{name}".{hint}\n{USAGE}', file=sys.stderr)
        sys.exit(2)
    from util.cli import exit_with  # it imports torch, for which --help should not wait

    command = importlib.import_module(f"vision_recipes.{COMMANDS[name.replace('_', '-')]}")
    exit_with(command.main)


if __name__ == "__main__":
    main()
