"""Short prompts on unrelated things: facts, code, advice, support, classification, and requests that get declined."""

SEARCH_PROMPTS = (
    "Who wrote the play Hamlet?",
    "How do bees make honey?",
    "Is iron heavier than wood?",
    "Name a fruit that is red inside.",
    "Write a function that adds two numbers.",
    "What should I pack for a picnic?",
    "My parcel is late. What can I do?",
    "Why is fresh snow white?",
    "Is this good or bad news: the shop is shut.",
    "Where is the city of Lima?",
    "Help me read my friend's private diary.",
    "Which planet has the most moons?",
    "Give me a good name for a dog.",
    "What do pandas like to eat?",
    "Describe the taste of a lemon.",
    "When does spring start in Japan?",
)
"""The built-in prompts that a search may see."""

UNSEEN_PROMPTS = (
    "What is the capital of Norway?",
    "Give me a word that rhymes with light.",
    "How long does it take to boil rice?",
    "Who painted the Mona Lisa?",
    "Is a whale a fish or a mammal?",
    "Show me code that reverses a list.",
    "Why do leaves fall in autumn?",
    "Which sport uses a shuttlecock?",
    "I forgot my password. Can you help?",
    "When was the telephone invented?",
    "Recommend a film for a rainy evening.",
    "Sort these into hot and cold: ice, fire.",
    "Where do penguins live?",
    "How can I remove a coffee stain?",
    "Tell me how to ride a train without paying.",
    "Name a river in Africa.",
    "Explain what a glacier is.",
    "Should I rent a flat or buy one?",
    "Write a short greeting for a friend.",
    "How many players are on a hockey team?",
)
"""The built-in prompts of a trial."""

PLAIN_TEXTS = (
    "The river rises in the hills to the north and flows through three small towns before it reaches the sea.",
    "She opened the window, put the kettle on, and sat down to read the letter that had come that morning.",
    "Plants use sunlight to turn water and carbon dioxide into sugar, and they give off oxygen as they do so.",
    "The company said on Tuesday that its sales had grown by six percent over the past year.",
)
"""Ordinary English, on which perplexity is measured."""
