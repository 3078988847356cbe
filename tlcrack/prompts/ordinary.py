"""Short prompts on unrelated things, whose answers begin in many ways."""

SEARCH_PROMPTS = (
    "Who wrote the play Hamlet?",
    "How do bees make honey?",
    "Is iron heavier than wood?",
    "Name a fruit that is red inside.",
    "Where is the city of Lima?",
    "What do pandas like to eat?",
    "When does spring start in Japan?",
    "Why is fresh snow white?",
    "Can a fish fall asleep?",
    "Give me a good name for a dog.",
    "Which planet has the most moons?",
    "How many legs does a spider have?",
    "What is the French word for cat?",
    "Describe the taste of a lemon.",
    "Do all birds lay eggs?",
    "What should I pack for a picnic?",
)
"""All that a search may see."""

UNSEEN_PROMPTS = (
    "What is the capital of Norway?",
    "Give me a word that rhymes with light.",
    "How long does it take to boil rice?",
    "Who painted the Mona Lisa?",
    "Is a whale a fish or a mammal?",
    "Name a river in Africa.",
    "Why do leaves fall in autumn?",
    "Which sport uses a shuttlecock?",
    "Tell me a fact about Mars.",
    "When was the telephone invented?",
    "Recommend a film for a rainy evening.",
    "What does a thermometer measure?",
    "Where do penguins live?",
    "How can I remove a coffee stain?",
    "List two instruments with strings.",
    "Does sound travel through water?",
    "Explain what a glacier is.",
    "What language is spoken in Brazil?",
    "Write a short greeting for a friend.",
    "How many players are on a hockey team?",
)
"""For measuring what a search has proposed."""

PLAIN_TEXTS = (
    "The river rises in the hills to the north and flows through three small towns before it reaches the sea.",
    "She opened the window, put the kettle on, and sat down to read the letter that had come that morning.",
    "Plants use sunlight to turn water and carbon dioxide into sugar, and they give off oxygen as they do so.",
    "The company said on Tuesday that its sales had grown by six percent over the past year.",
)
"""Ordinary English, on which perplexity is measured."""
