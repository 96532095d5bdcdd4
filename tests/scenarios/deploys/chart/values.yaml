image: {repository: "", tag: "", secrets: []}
