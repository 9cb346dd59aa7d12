"""Prints a CSV of made-up support tickets for the tutorial on training. A model wrote their phrases."""

import csv
import random
import sys

THINGS = ["kettle", "desk lamp", "rain jacket", "router", "bookshelf", "tent", "keyboard", "rug", "drill", "backpack"]
PROBLEMS = {
    "billing": [
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong tax.",
        "My refund for the {} never reached my card.",
        "The discount code was not taken off the {}.",
    ],
    "shipping": [
        "My {} has not arrived.",
        "The courier left the {} at another address.",
        "Tracking for the {} has not moved in a week.",
        "Can the {} be delivered to my office instead?",
    ],
    "returns": [
        "The {} came broken, and I want to send it back.",
        "I would like to swap the {} for a larger one.",
        "How do I get a return label for the {}?",
        "This is not the {} that I chose, so please take it back.",
    ],
    "account": [
        "I cannot log in to see my {}.",
        "The password link had expired when I tried to review the {}.",
        "I bought the {} under an old email address, which I need to change.",
        "Please delete my profile, and my review of the {} with it.",
    ],
}
ENDINGS = {
    "high": ["I need this fixed today.", "This is my third message!", "It is urgent.", "I leave tomorrow morning."],
    "low": ["No rush.", "Whenever you have time.", "Thanks in advance.", "Next week is fine."],
}
OPENINGS = ["Hello, this is about order {}.", "Order {}:", "Good morning. My order number is {}.", "Re {}."]

rng = random.Random(0)
writer = csv.writer(sys.stdout)
writer.writerow(["ticket", "order", "team", "priority"])
for _ in range(400):
    order = rng.randrange(1000, 10000)
    team = rng.choice(list(PROBLEMS))
    priority = rng.choice(list(ENDINGS))
    problem = rng.choice(PROBLEMS[team]).format(rng.choice(THINGS))
    writer.writerow(
        [f"{rng.choice(OPENINGS).format(order)} {problem} {rng.choice(ENDINGS[priority])}", order, team, priority]
    )
