"""One planner per op: a pure function from a problem and a card to a plan."""
