"""English stop words. Negations are excluded, because they invert a text's sentiment.

The list is part of the run format, so it cannot come from a library.
"""

STOP_WORDS = frozenset(
    """
    a an the this that these those each both some such other any all own same few
    i me my myself we us our ours ourselves you your yours yourself yourselves he him his himself
    she her hers herself it its itself they them their theirs themselves
    i'm i've i'd i'll we're we've we'd we'll you're you've you'd you'll he's he'd he'll
    she's she'd she'll it's it'll they're they've they'd they'll that's there's
    who whom whose which what when where why how here there then once now again further
    am is are was were be been being has have had having do does did doing will shall can
    and or if as so than because while until
    about above after against at before below between by down during for from in into of off on
    out over through to under up with
    """.split()  # noqa: SIM905
)
