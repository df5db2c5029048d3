# Written for these tests. Each language has its stop words, and one short article.
eng_Latn:
  stopwords: [the, be, to, of, and, that, have, with]
  text: |-
    The old ferry will return to the river in May, the town's council said on Monday.
    Volunteers have spent three winters replacing its planks, and Dr. Hale paid for a new engine.
    "We didn't think that it would ever float again," said one of them, a well-known local carpenter.
    A crossing takes 12 minutes and costs $2.50, with no charge for children or bicycles.
    Until the bridge opened in 1974, farmers on the far bank used it to bring their cattle to market.[1]
    Some residents fear that visitors will fill the narrow lanes (there are only forty parking spaces).
    Can a small boat really bring trade back to the high street?
    The baker, whose shop faces the landing, has already ordered six more tables.
    Timetables will be posted at the library and at www.example.org/ferry before Easter.
deu_Latn:
  stopwords: [der, die, und, das, mit, von]
  text: |-
    Die alte Fähre soll im Mai wieder über den Fluss fahren, teilte der Stadtrat am Montag mit.
    Freiwillige haben drei Winter lang die Planken ersetzt, und ein Verein bezahlte den neuen Diesel-Motor.
    „Wir hätten nie gedacht, dass sie noch einmal schwimmt“, sagte ein Tischler aus dem Ort.
    Eine Überfahrt dauert 12 Minuten, Kinder und E-Bikes fahren umsonst.
    Bis zum Bau der Brücke brachten die Bauern vom anderen Ufer ihr Vieh damit zum Markt.
    Manche Anwohner fürchten, dass Besucher die engen Gassen zuparken werden.
    Der Bäcker am Anleger hat trotzdem schon sechs weitere Tische bestellt.
fra_Latn:
  stopwords: ["l'", "d'", "qu'", dont]
  text: |-
    L'ancien bac traversera de nouveau la rivière en mai, a annoncé l'adjointe au maire.
    Des bénévoles ont passé trois hivers à changer ses planches, avec l'aide d'un charpentier.
    « Nous ne pensions pas qu'il flotterait encore », raconte celui-ci.
    La traversée dure 12 minutes, et elle est gratuite pour les enfants pendant le week-end.
    Avant l'ouverture du pont, les paysans d'en face menaient ainsi leurs bêtes au marché.
    Certains habitants craignent que les visiteurs n'encombrent les ruelles du centre.
    Le boulanger, dont la boutique donne sur le quai, a déjà commandé six tables.
rus_Cyrl:
  stopwords: [в, и, на, что, с]
  text: |-
    Старый паром вернётся на реку в мае, сообщил в понедельник городской совет.
    Добровольцы три зимы меняли доски, а новый двигатель оплатил местный врач.
    «Мы не думали, что он когда-нибудь поплывёт», — сказал один из плотников.
    Переправа занимает 12 минут, дети и велосипедисты едут бесплатно.
    До открытия моста крестьяне с другого берега возили на нём скот на рынок.
    Некоторые жители боятся, что приезжие заставят машинами узкие улицы.
    Пекарь, чья лавка стоит у причала, уже заказал ещё шесть столов.
hin_Deva:
  stopwords: [के, में, है, की, और, से]
  text: |-
    नगर परिषद ने सोमवार को बताया कि पुरानी नाव मई में फिर से नदी पर चलेगी।
    गाँव के लोगों ने तीन साल तक उसके तख्ते बदले, और एक डॉक्टर ने नए इंजन का खर्च उठाया।
    एक बढ़ई ने कहा, "हमें नहीं लगा था कि यह दोबारा तैरेगी।"
    नदी पार करने में 12 मिनट लगते हैं और बच्चों के लिए कोई किराया नहीं है।
    पुल बनने से पहले दूसरे किनारे के किसान अपने पशु इसी से बाज़ार लाते थे।
    कुछ निवासियों को डर है कि छोटी-छोटी गलियाँ गाड़ियों से भर जाएँगी।
    घाट के सामने वाले हलवाई ने छह नई मेज़ें मँगवा ली हैं।
cmn_Hani:
  stopwords: [的, 在, 了, 和, 是]
  text: |-
    镇政府星期一宣布，那条老渡船将在五月重新回到河上。
    志愿者用了三个冬天更换船板，一位医生出钱买了新的发动机。
    当地的一名木匠说：“我们没想到它还能浮起来。”
    过河需要12分钟，儿童和自行车都是免费的。
    大桥建成以前，对岸的农民靠它把牲口运到集市。
    有些居民担心游客的汽车会堵住狭窄的街道。
    码头对面的面包店已经多订了六张桌子。
jpn_Jpan:
  stopwords: [の, に, を, は, が]
  text: |-
    古い渡し船が五月に川へ戻ると、町議会が月曜日に発表した。
    住民たちは三度の冬をかけて板を張り替え、新しいエンジンの代金は医師が払った。
    地元の大工は「もう一度浮かぶとは思わなかった」と話す。
    対岸までは12分かかり、子どもと自転車は無料だ。
    橋ができる前は、向こう岸の農家がこの船で牛を市場へ運んでいた。
    観光客の車で狭い道が混むことを心配する人もいる。
    船着き場の前のパン屋は、すでにテーブルを六つ注文した。
tha_Thai:
  stopwords: [ใน, ที่, และ, ของ, จะ]
  text: |-
    สภาเมืองประกาศเมื่อวันจันทร์ว่าเรือข้ามฟากลำเก่าจะกลับมาให้บริการในเดือนพฤษภาคม
    อาสาสมัครใช้เวลาสามปีเปลี่ยนไม้กระดาน และหมอคนหนึ่งออกเงินซื้อเครื่องยนต์ใหม่
    ช่างไม้ของหมู่บ้านบอกว่าเขาไม่เคยคิดว่ามันจะลอยน้ำได้อีก
    การข้ามแม่น้ำใช้เวลา 12 นาที เด็กและจักรยานไม่ต้องเสียเงิน
    ก่อนที่จะมีสะพาน ชาวนาฝั่งตรงข้ามใช้เรือลำนี้พาวัวไปตลาด
    ชาวบ้านบางคนกลัวว่ารถของนักท่องเที่ยวจะทำให้ถนนแคบติดขัด
    ร้านขนมปังหน้าท่าเรือสั่งโต๊ะเพิ่มแล้วหกตัว
kor_Hang:
  stopwords: [의, 는, 을, 에, 이]
  text: |-
    시의회는 낡은 나룻배가 오월에 강으로 돌아온다고 월요일에 밝혔다.
    자원봉사자들이 삼 년 동안 널빤지를 갈았고, 마을의 의사가 새 엔진을 샀다.
    한 목수는 "배가 다시 뜰 줄은 몰랐다"라고 말했다.
    강을 건너는 데 12분이 걸리며, 어린이와 자전거는 무료다.
    다리가 생기기 전에는 건너편 농부들이 이 배로 소를 시장에 데려갔다.
    일부 주민은 관광객의 차가 좁은 골목을 막을까 걱정한다.
    나루터 앞의 빵집은 벌써 탁자 여섯 개를 더 주문했다.
