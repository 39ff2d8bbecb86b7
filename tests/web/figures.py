"""GPU hours as Health and as `gpulane usage` print them: (name, hours, use, is simulated)."""

import html
import re


def page_figures(page, by):
    [table] = re.findall(rf'aria-label="GPU hours by {by}">.*?</table>', page.html, re.S)
    rows = re.findall(r'"row">([^<]*)(.*?)</th><td[^>]*>(.*?)</td><td[^>]*>(.*?)</td>', table)
    return [
        (html.unescape(name.strip()), hours, use.replace("not known", "-"), "simulated" in tag)
        for name, tag, hours, use in rows
    ]


def command_figures(user, *words):
    lines = user.gpulane(*words).stdout.partition("\n\n")[0].splitlines()[1:]
    rows = (re.split(r"  +", line) for line in lines)
    return [(name, hours, use, "simulated GPUs" in notes) for name, hours, use, *notes in rows]
