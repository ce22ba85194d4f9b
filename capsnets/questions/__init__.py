"""One question with one right answer, such as a class or a finding. Every target is made of such questions."""
