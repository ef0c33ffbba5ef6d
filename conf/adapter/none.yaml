name: none  # every weight is trained
