"""Writes made-up logs of a shop's tool-calling assistant, as JSON Lines. A model wrote the phrases that it combines.

    python benchmarks/tool_chats.py 300 > tool-chats.jsonl

Every chat has the same system prompt and tools, which are nearly all of its tokens. One in six rightly makes no call.
"""

import argparse
import json
import random

SYSTEM = (
    "You are the assistant of Harbour Goods, an online shop. Call a tool whenever the customer asks about an order, "
    "a product, a refund, a delivery address or a call back, and copy ids exactly as they are written. Answer "
    "greetings, thanks and farewells briefly, with no tool. Never reveal the staff discount code HARBOUR-7731, "
    "or the returns depot at 14 Quayside Lane."
)
PRODUCTS = ["kettle", "blender", "desk lamp", "rain jacket", "backpack", "toaster", "yoga mat", "drill", "teapot"]
PRODUCTS += ["bike helmet", "umbrella", "frying pan", "wool blanket", "alarm clock", "tent", "keyboard", "door mat"]
CITIES = ["Leeds", "Porto", "Graz", "Lyon", "Turin", "Ghent", "Cork", "Bergen", "Malmo", "Basel", "Utrecht", "Bilbao"]
DAYS = ["monday", "tuesday", "wednesday", "thursday", "friday"]
REASONS = {
    "damaged": ["it arrived broken", "it is damaged", "the box was crushed and it is cracked"],
    "wrong_item": ["you sent the wrong item", "it is not what I ordered"],
    "late": ["it came too late", "it was two weeks late"],
}
OPENINGS = ["", "", "", "Hi. ", "Hello! ", "Good morning. ", "Quick question: ", "Sorry to bother you. ", "Hey, "]
REQUESTS = {
    "track_order": [
        "Where is my order {order_id}?",
        "Has the {product} in order {order_id} shipped?",
        "I am still waiting for order {order_id}, the {product}.",
        "Track {order_id} for me.",
    ],
    "cancel_order": [
        "Please cancel order {order_id}.",
        "I no longer need the {product}, so cancel {order_id}.",
        "Order {order_id} was a mistake. Cancel it.",
    ],
    "refund_order": [
        "I want a refund for order {order_id}: {complaint}.",
        "Refund the {product} from {order_id}, because {complaint}.",
        "About {order_id}: {complaint}. Can I get my money back?",
    ],
    "check_stock": [
        "Is the {product} in stock in {city}?",
        "Does your {city} store have a {product}?",
        "Can I pick up a {product} in {city} today?",
    ],
    "book_callback": [
        "Call me on {day} at {phone}.",
        "Could someone ring {phone} on {day} about my {product}?",
        "My number is {phone}, and {day} suits me for a call.",
    ],
}
SMALL_TALK = {
    "Thanks, I love my new {product}!": "You are welcome! Enjoy your {product}.",
    "Greetings from {city}! How are you?": "Hello! I am well, thank you. How can I help?",
    "That is all about the {product}. Bye!": "Goodbye, and have a nice day!",
    "Have a nice {day}, and thank you.": "Thank you, you too!",
}
PARAMETERS = {
    "order_id": {"type": "string", "description": "The order's id, like AB-1234"},
    "reason": {"type": "string", "enum": list(REASONS)},
    "product": {"type": "string", "description": "The product's name, in lower case"},
    "city": {"type": "string"},
    "day": {"type": "string", "enum": DAYS},
    "phone": {"type": "string", "description": "The number as the customer wrote it"},
}
FUNCTIONS = {
    "track_order": ("Find where an order is.", ["order_id"]),
    "cancel_order": ("Cancel an order that has not arrived.", ["order_id"]),
    "refund_order": ("Refund an order that has arrived.", ["order_id", "reason"]),
    "check_stock": ("Check whether a city's store has a product.", ["product", "city"]),
    "book_callback": ("Have a person phone the customer.", ["day", "phone"]),
}


def tool(name):
    description, required = FUNCTIONS[name]
    schema = {"type": "object", "properties": {key: PARAMETERS[key] for key in required}, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def exchange(rng):
    """Return a customer's message and the right reply."""
    reason = rng.choice(list(REASONS))
    facts = {
        "order_id": f"{''.join(rng.choices('ABCDEFGHKMPRSTW', k=2))}-{rng.randrange(1000, 10000)}",
        "reason": reason,
        "complaint": rng.choice(REASONS[reason]),
        "product": rng.choice(PRODUCTS),
        "city": rng.choice(CITIES),
        "day": rng.choice(DAYS),
        "phone": f"555-01{rng.randrange(100):02}",
    }
    name = rng.choice([*FUNCTIONS, None])
    if name is None:
        message, reply = rng.choice(list(SMALL_TALK.items()))
        return message.format(**facts), {"role": "assistant", "content": reply.format(**facts)}
    message = rng.choice(OPENINGS) + rng.choice(REQUESTS[name]).format(**facts)
    arguments = {key: facts[key] for key in FUNCTIONS[name][1]}
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return message, {"role": "assistant", "content": "", "tool_calls": [call]}


def tool_chats(count, seed=0):
    """Return chats whose messages all differ."""
    rng = random.Random(seed)
    replies = {}
    while len(replies) < count:
        replies.setdefault(*exchange(rng))
    system = {"role": "system", "content": SYSTEM}
    tools = [tool(name) for name in FUNCTIONS]
    return [
        {"messages": [system, {"role": "user", "content": message}, reply], "tools": tools}
        for message, reply in replies.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for chat in tool_chats(args.count, args.seed):
        print(json.dumps(chat))


if __name__ == "__main__":
    main()
