"""The usual names of marks and settings, without case and separators. They settle what the values leave open."""

import re

_EPISODE = ("episode", "ep", "trajectory", "traj", "rollout", "demo", "eps", "path", "seq")


def _spellings(starts: tuple[str, ...], endings: str) -> tuple[str, ...]:
    """Each start with each ending. The ending "-" is none."""
    return tuple(start + ending.strip("-") for start in starts for ending in endings.split())


# Each in order of trust.
ENDS = (
    *_spellings(_EPISODE, "ends end endindices endidx terminals boundaries"),
    "ends",
    "islast",
    "endofepisode",
    "doneidxs",
)
STARTS = (*_spellings(_EPISODE, "starts start startindices startidx offsets"), "starts", "isfirst", "first", "offsets")
SPLITS = ("indices", "splits", "splitindices")
LENGTHS = (
    *_spellings(_EPISODE, "lengths length lens len"),
    "lengths",
    "length",
    "lens",
    "sequencelengths",
    "numsteps",
    "nsteps",
    "numtimesteps",
)
EPISODE_IDS = (*_spellings(_EPISODE[:6], "- id ids index idx number num no name"), "episodes", "epsid")
RUN_IDS = _spellings(("run", "seed", "trial", "session", "game", "match"), "- id index idx name")
ENVIRONMENT_IDS = (*_spellings(("env", "environment", "worker"), "- id ids index idx"), "info/envid", "infos/envid")
AGENT_IDS = _spellings(("agent", "player"), "- id ids index idx name")
RARE_ENDS = (
    *_spellings(("done", "dones", "terminal", "terminals", "timeout", "truncated"), "flag flags float"),
    *_spellings(("episode", "ep", "game"), "done dones over"),
    *("isterminals", "isdones", "term", "terms", "trunc", "truncs", "end", "last"),
)
RARE_STARTS = ("new", "news", "newepisode", "isstart", "firsts")
GOING_ON = ("notdone", "notdones", "nonterminal", "nonterminals", "notterminal")  # 0 on an episode's last row
STEP_COUNTERS = ("step", "steps", "timestep", "timesteps", "stepindex", "stepidx", "frameindex", "t")
FRAME_NUMBERS = ("fr", "frame", "frameid", "frameidx", "frameindex", "framenumber", "framenum", "frameno")
MASKS = ("mask", "masks", "valid", "valids", "filled", "attentionmask")
CURSORS = ("ptr", "pos", "position", "top")
CAPACITIES = ("full", "capacity", "buffersize", "maxsize", "size")
FILL_LEVELS = (*LENGTHS, "size", "currentsize", "crtsize", "numinbuffer", "memcntr", *CURSORS, "idx")
ENVIRONMENT_COUNTS = ("nenvs", "numenvs", "nenv", "numenv")
LATENTS = ("mu", "mus", "logvar", "logvars", "logsigma", "logstd")

CAMERA = re.compile(
    r"(?i).*(cam|view|rgb|depth|colou?r|wrist|hand|head|front|back|rear|left|right|cent(er|re)|top|side|seg|mask).*"
)
LIKE_AN_ID = re.compile(r".*(id|ids|uuid|index|idx|name|number|num|key)")
LIKE_A_COUNTER = re.compile(r".*(step|seq|frame|index|idx|tick|time|count|order).*|t|i|k|n")
_ONE = "(ep|episode|traj|trajectory|demo|game)"
ONE_EPISODE = re.compile(rf"((.*/)?{_ONE}|(.*[/_\-])?{_ONE}[_\-]?\d+)(\.\w+)*", re.IGNORECASE)  # a file's name
