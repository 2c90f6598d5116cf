"""What a model says when it is listened to. No numbers or names, which a recogniser may write in several ways."""

# By Whisper's code: the language's name, and its sentences.
SENTENCES: dict[str, tuple[str, list[str]]] = {
    "en": (
        "english",
        [
            "The children walked home from school in the rain.",
            "Please open the window before you leave the room.",
            "My brother found a small boat near the river.",
            "We had a long talk about music after dinner.",
        ],
    ),
    "de": (
        "german",
        [
            "Die Kinder gehen nach der Schule nach Hause.",
            "Bitte mach das Fenster auf, es ist sehr warm.",
            "Mein Bruder hat ein kleines Boot gekauft.",
            "Wir haben am Abend lange über Musik gesprochen.",
        ],
    ),
    "es": (
        "spanish",
        [
            "Los niños vuelven a casa después de la escuela.",
            "Por favor, abre la ventana antes de salir.",
            "Mi hermano tiene un barco pequeño cerca del río.",
            "Esta noche vamos a hablar de música con los amigos.",
        ],
    ),
    "fr": (
        "french",
        [
            "Les enfants sont à la maison depuis ce matin.",
            "Il faut ouvrir la fenêtre avant de partir.",
            "Mon frère a un petit bateau près de la rivière.",
            "Nous avons beaucoup de travail cette semaine.",
        ],
    ),
    "it": (
        "italian",
        [
            "I bambini tornano a casa dopo la scuola.",
            "Per favore, apri la finestra prima di uscire.",
            "Mio fratello ha una piccola barca vicino al fiume.",
            "Questa sera parliamo di musica con gli amici.",
        ],
    ),
    "nl": (
        "dutch",
        [
            "De kinderen gaan na school naar huis.",
            "Kun je het raam even open doen?",
            "Mijn broer heeft een kleine boot gekocht.",
            "We hebben gisteren lang over muziek gepraat.",
        ],
    ),
    "pt": (
        "portuguese",
        [
            "As crianças voltam para casa depois da escola.",
            "Por favor, abra a janela antes de sair.",
            "O meu irmão tem um barco pequeno perto do rio.",
            "Esta noite vamos falar de música com os amigos.",
        ],
    ),
    # These characters are the same in the simplified and the traditional script.
    "zh": (
        "chinese",
        [
            "今天早上我和朋友一起去看山。",
            "她的妹妹每天都在家做早餐。",
            "明天下午可能有大雨。",
            "我知道你最近工作很忙。",
        ],
    ),
}
